"""The subcommands of vil-pretrain. Each imports torch only once its flags are parsed."""
