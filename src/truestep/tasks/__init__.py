"""What is minimised. An objective reports sums and counts, and knows nothing of accumulation."""
