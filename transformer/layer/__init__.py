"""One Transformer layer as plain data and functions. Every front end reads its modules into these, and runs them."""
