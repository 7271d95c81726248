"""Files of questions, annotations and results."""
