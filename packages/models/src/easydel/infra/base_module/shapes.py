"""The shapes that most signatures share. They are annotations only: nothing checks them at run time."""

from jaxtyping import Array, Bool, Float, Int, Shaped

Hidden = Float[Array, "batch length embed"]
Heads = Float[Array, "batch length _heads _dim"]  # Queries, keys and values may differ in the last two.
Ids = Int[Array, "#batch length"]  # of tokens, segments or positions
Positions = Int[Array, "*axes #batch length"]  # with a leading axis if they are multimodal
Mask = Shaped[Array, "batch length"]  # 0 is padding
Real = Bool[Array, "batch length"]  # False is padding
Pixels = Float[Array, "*groups images channels height width"]
PerSequence = Int[Array, "batch"]
