"""The generated corpus: pictures of shapes, with their captions and questions."""
