"""What the exports of fixed patterns share."""
