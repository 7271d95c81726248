"""The commands for VQA models and their answers, a module each."""
