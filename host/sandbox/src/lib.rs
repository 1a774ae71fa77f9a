//! Loads plugins and runs them within their grants and limits.
