"""The bottom-up detector of Anderson et al. (2018): Faster R-CNN with a head for attributes."""
