"""The user interface: properties, panels, the viewport overlay and the state that they display."""
