# The settings' defaults are this preset.
{}
