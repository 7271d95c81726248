"""Visual question answering, trained through pretrain.engine."""
