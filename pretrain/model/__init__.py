"""The two-stream Transformer (ERNIE-ViL) and its heads. Start at `backbone.py`, then `pretraining.py`.

    the network   config backbone layers attention triton_attention primitives pretraining vectors
    its inputs    tokenizer packing shared_pairs filler
    its weights   stored metadata bert
    its methods   pairs embedder lazy_extractor arguments

Both streams are packed: a tensor holds the rows of all samples end to end, without padding. A row is one
token or one region. Shapes in comments use these letters:

    B  samples             L  width of an attention grid     D  width of a stream
    T  text rows in all    R  region rows in all             F  width of a region's features
    N  rows of either stream                                 E  width of an image's or a text's vector
"""
