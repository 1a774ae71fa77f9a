mod predictions;
mod scoring;
