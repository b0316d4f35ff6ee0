//! What every long-running role has: probes, metrics and a clean stop.
