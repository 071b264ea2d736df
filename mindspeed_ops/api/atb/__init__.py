"""Import paths of the operators that MindSpeed takes from ATB."""
