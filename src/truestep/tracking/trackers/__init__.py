"""Where metrics are sent. A tracker is one file."""
