//! The `images` source.

use std::path::PathBuf;

use roundpen_core::config::{Checked, require};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

/// A folder of images for each class. The transforms have torchvision's names and meanings, and
/// apply in the order of the fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ImagesConfig {
    /// The folder that holds the classes' folders.
    pub folder: PathBuf,
    /// The new size; one number is that of the shorter side.
    pub resize: Option<ImageSize>,
    /// The size of the middle part to keep.
    pub center_crop: Option<ImageSize>,
    /// The size to which a random part is resized.
    pub random_resized_crop: Option<ImageSize>,
    /// The least and the most of the area that the random part covers; by default 0.08 and 1.
    pub scale: Option<[f64; 2]>,
    /// The least and the most width over height of the random part; by default 3/4 and 4/3.
    pub ratio: Option<[f64; 2]>,
    /// The probability that an image is mirrored.
    pub random_horizontal_flip: Option<Probability>,
    /// The probability that an image is turned upside down.
    pub random_vertical_flip: Option<Probability>,
    /// What is done to the values, after they are scaled to lie from 0 to 1.
    pub normalize: Option<Normalize>,
    /// How pixels are resampled; by default bilinear.
    pub interpolation: Option<Interpolation>,
    /// Whether files that do not decode are left out, with a count.
    pub skip_damaged: Option<bool>,
}

impl ImagesConfig {
    pub(super) fn check(&self) -> Checked {
        let sizes = [
            ("resize", self.resize),
            ("center_crop", self.center_crop),
            ("random_resized_crop", self.random_resized_crop),
        ];
        for (key, size) in sizes {
            let sides = size.map_or([1, 1], ImageSize::height_and_width);
            let fits = sides.iter().all(|side| (1..=8192).contains(side));
            require(fits, key, "needs sides of 1 to 8192 pixels")?;
        }
        for (key, range) in [("scale", self.scale), ("ratio", self.ratio)] {
            let Some([least, most]) = range else { continue };
            require(self.random_resized_crop.is_some(), key, "needs random_resized_crop")?;
            let ordered = 0.0 < least && least <= most && most.is_finite();
            require(ordered, key, "must be [least, most], both above 0")?;
        }
        let Some(Normalize { mean, std }) = &self.normalize else { return Ok(()) };
        for (key, values) in [("normalize.mean", mean), ("normalize.std", std)] {
            let fits = matches!(values.len(), 1 | 3) && values.iter().all(|v| v.is_finite());
            require(fits, key, "must list one number, or three for red, green and blue")?;
        }
        require(std.iter().all(|&value| value > 0.0), "normalize.std", "must be above 0")
    }
}

/// A size in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "this is no size; write 224, or [height, width]")]
pub enum ImageSize {
    /// A square, or for `resize` the shorter side.
    Side(u32),
    /// Height and width.
    Exact([u32; 2]),
}

impl ImageSize {
    /// The size, with one number taken as a square.
    pub fn height_and_width(self) -> [u32; 2] {
        match self {
            Self::Side(side) => [side; 2],
            Self::Exact(size) => size,
        }
    }
}

/// A probability; `true` is one half.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Probability(pub f64);

impl<'de> Deserialize<'de> for Probability {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::Boolean(on) => Ok(Self(if on { 0.5 } else { 0.0 })),
            toml::Value::Integer(whole @ (0 | 1)) => Ok(Self(whole as f64)),
            toml::Value::Float(share) if (0.0..=1.0).contains(&share) => Ok(Self(share)),
            value => Err(D::Error::custom(format!(
                "{value} is no probability; write true, or a number from 0 to 1"
            ))),
        }
    }
}

/// `(value - mean) / std`, by channel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Normalize {
    pub mean: Vec<f64>,
    pub std: Vec<f64>,
}

/// A resampling filter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Interpolation {
    #[default]
    Bilinear,
    Bicubic,
    Lanczos,
}
