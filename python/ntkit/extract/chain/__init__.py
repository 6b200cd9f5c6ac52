"""The closed-form route, for modules that are plain chains of layers."""
