"""The cost model, which orders configs before any is timed."""
