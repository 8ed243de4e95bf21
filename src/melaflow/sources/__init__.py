"""Files as users have them: layouts, tables, labels, fetch and push."""
