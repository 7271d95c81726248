"""Words to their structure: the network, its weights and tables, and the decoder."""
