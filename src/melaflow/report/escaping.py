"""Escapes the characters of untrusted text that a terminal or viewer would interpret."""

_CONTROL_CODES = [*range(0x09), *range(0x0A, 0x20), *range(0x7F, 0xA0)]  # all but the tab
_BIDIRECTIONAL_CODES = [0x061C, 0x200E, 0x200F, *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_LINE_SEPARATOR_CODES = [0x2028, 0x2029]
_SURROGATE_CODES = range(0xD800, 0xE000)  # from file names that are not UTF-8

_LINE_ESCAPES = {
    code: f"\\x{code:02x}" if code <= 0xFF else f"\\u{code:04x}"
    for code in (*_CONTROL_CODES, *_BIDIRECTIONAL_CODES, *_LINE_SEPARATOR_CODES, *_SURROGATE_CODES)
}
_TEXT_ESCAPES = {code: escape for code, escape in _LINE_ESCAPES.items() if chr(code) != "\n"}


def escape_text(text: str) -> str:
    """Backslash-escape control and bidirectional characters, except newlines and tabs."""
    return text.translate(_TEXT_ESCAPES)


def escape_line(text: str) -> str:
    """As `escape_text`, including newlines. For a name or a table cell."""
    return text.translate(_LINE_ESCAPES)
