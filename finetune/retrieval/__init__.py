"""Image and text retrieval, as on Flickr30K and COCO."""
