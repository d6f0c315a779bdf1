"""Makes src/model/architectures.json by building each of transformers' models with no weights.

The table has three kinds of entry, which src/model/table.rs describes: a `model_type`, a model
class, and the conversions that transformers applies to stored names as it loads them.
"""
