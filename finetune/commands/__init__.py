"""The subcommands of vil-finetune, a module each."""
