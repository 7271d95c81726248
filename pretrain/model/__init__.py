"""The two-stream Transformer (ERNIE-ViL) and its heads.

Both streams are packed: a tensor holds the rows of all samples end to end, without padding.
Shapes in comments use these letters:

    B  samples             L  width of an attention grid     D  width of a stream
    T  text rows in all    R  region rows in all             F  width of a region's features
    N  rows of either stream
"""
