"""`train` and `finetune` for the languages of `progrip_core.languages`."""
