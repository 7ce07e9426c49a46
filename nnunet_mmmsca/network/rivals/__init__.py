"""The networks that the paper compares itself with. Each takes one patch and gives one tensor of logits."""
