"""Reading users' tables, lists and caption files, and drawing the generated scenes."""
