"""The real decision core driving a compiled model of a fleet."""
