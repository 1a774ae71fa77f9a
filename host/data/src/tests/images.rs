use std::io::Cursor;

use image::{ImageFormat, Rgb, RgbImage};
use serde_json::json;

use super::*;

fn files() -> impl Strategy<Value = Vec<u8>> {
    use ImageFormat::{Bmp, Jpeg, Png, Pnm, Tiff, WebP};
    let formats = prop::sample::select(vec![Png, Jpeg, Bmp, Pnm, Tiff, WebP]);
    (1..20u32, 1..20u32, formats).prop_map(|(width, height, format)| {
        let image = RgbImage::from_pixel(width, height, Rgb([255, 0, 102]));
        let mut file = Cursor::new(Vec::new());
        image.write_to(&mut file, format).unwrap();
        file.into_inner()
    })
}

/// The pixels of a folder with one file.
fn load(file: &[u8]) -> Result<Vec<f64>> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("only.png"), file)?;
    let images = json!({ "folder": folder.path(), "resize": 5, "random_resized_crop": [2, 3] });
    let sets = open(&json!({ "num_workers": 1, "train": { "images": images } }), &[])?;
    Ok(values(&everything(&*sets.train)?, "x"))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_plain_colour_survives_at_any_size(file in files()) {
        let pixels = load(&file).unwrap();
        prop_assert_eq!(pixels.len(), 18);
        for (plane, level) in pixels.chunks(6).zip([1.0, 0.0, 0.4]) {
            prop_assert!(plane.iter().all(|value| (value - level).abs() < 0.02), "{pixels:?}");
        }
    }

    #[test]
    fn truncation_is_refused(file in files(), cut: Index) {
        // A PNG's last four bytes are the checksum of an empty chunk.
        assert_refused(load(&file[..cut.index(file.len() - 4)]), &["only.png"]);
    }

    #[test]
    fn damage_is_refused_or_harmless(file in files(), damage in damage()) {
        match load(&damaged(file, &damage)) {
            Ok(pixels) => prop_assert_eq!(pixels.len(), 18),
            refused => assert_refused(refused, &["only.png"]),
        }
    }
}
