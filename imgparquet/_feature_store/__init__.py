from imgparquet._feature_store.feature_store import FeatureStore

__all__ = ["FeatureStore"]
