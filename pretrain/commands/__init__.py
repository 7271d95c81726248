"""The subcommands of vil-pretrain, a module each."""
