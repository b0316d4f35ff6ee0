//! Entry points for the fuzz targets in `fuzz/`. Not part of the public interface.
