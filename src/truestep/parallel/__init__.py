"""One model on several processes: whole on each (DDP), or in shards (FSDP2)."""
