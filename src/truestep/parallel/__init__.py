"""One model on several ranks: replicated (DDP) or sharded (FSDP2). No other package knows of shards."""
