"""One optimizer step under DeepSpeed ZeRO. No other folder imports DeepSpeed."""
