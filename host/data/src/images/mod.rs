//! A folder of images for each class, decoded and transformed on worker threads.

mod decode;
mod listing;
mod transform;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use listing::Listing;
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use roundpen_core::array::{Array, DType};
use roundpen_core::data::{Batch, Dataset, Field, RngKey};
use roundpen_core::random::Random;
use roundpen_core::suggest;
use serde::{Deserialize, Serialize};
use sha2::Digest;
use transform::Transform;

use crate::batch::{check_indices, zeroed_buffer};
use crate::bytes::in_file;
use crate::cache::{self, Key};
use crate::config::{ImageSize, ImagesConfig};
use crate::options::Guessing;
use crate::progress::Progress;
use crate::records::Vocabulary;

/// By default there is one worker for each core, up to this many.
const MAX_WORKERS: usize = 8;
/// How many damaged files are named one by one.
const MAX_NAMED_FILES: usize = 10;

/// What later image datasets inherit from the run's first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inherited {
    config: ImagesConfig,
    classes: Vec<String>,
    /// Set for a run of release 0.1. Reading more formats would change its classes and samples.
    only_jpeg_and_png: bool,
    /// The threads that all datasets share, once the first has started them.
    #[serde(skip)]
    workers: Option<Arc<ThreadPool>>,
}

impl Inherited {
    /// Takes the transforms of a resumed run's training set. The classes stay.
    pub fn update_from(&mut self, train: &ImagesConfig) {
        self.config = ImagesConfig { folder: PathBuf::new(), ..train.clone() };
    }
}

/// Images as `x`, and their classes as `y`.
pub struct Images {
    fields: Vec<Field>,
    files: Vec<(PathBuf, Option<usize>)>,
    classes: Vec<String>,
    transform: Transform,
    /// The height and width of every sample.
    size: [u32; 2],
    workers: Arc<ThreadPool>,
}

impl Images {
    /// Opens a dataset that inherits from `first`, or fills `first` in if that is empty.
    pub fn open(
        config: &ImagesConfig,
        first: &mut Option<Inherited>,
        workers: Option<usize>,
        guessing: Guessing,
    ) -> Result<Self> {
        let only_jpeg_and_png = first
            .as_ref()
            .map_or(guessing == Guessing::Release0_1, |first| first.only_jpeg_and_png);
        let config = first.as_ref().map_or(config.clone(), |first| inherit(config, &first.config));
        let mut listing =
            in_file(&config.folder, || Listing::of(&config.folder, only_jpeg_and_png))?;
        let first = first.get_or_insert_with(|| Inherited {
            config: ImagesConfig { folder: PathBuf::new(), ..config.clone() },
            classes: listing.classes.clone(),
            only_jpeg_and_png,
            workers: None,
        });
        let workers = match &mut first.workers {
            Some(running) => Arc::clone(running),
            none => Arc::clone(none.insert(Arc::new(start_workers(workers)?))),
        };
        in_file(&config.folder, || renumber(&mut listing, &first.classes))?;
        let sizes = image_sizes(&listing, &config, &workers)?;
        let intact = listing.files.into_iter().zip(sizes).filter(|(_, size)| *size != [0, 0]);
        let (files, sizes): (Vec<_>, Vec<_>) = intact.unzip();
        ensure!(!files.is_empty(), "every image in {} is damaged", config.folder.display());

        let transform = Transform::new(config);
        let size = common_size(&files, &sizes, &transform)?;
        let row_shape = [3, size[0], size[1]].map(|side| Some(side as usize)).into();
        let mut fields = vec![Field { name: "x".into(), dtype: DType::F32, row_shape }];
        if !listing.classes.is_empty() {
            fields.push(Field { name: "y".into(), dtype: DType::I64, row_shape: vec![] });
        }
        let classes = first.classes.clone();
        Ok(Self { fields, files, classes, transform, size, workers })
    }
}

fn start_workers(count: Option<usize>) -> Result<ThreadPool> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let builder = ThreadPoolBuilder::new().thread_name(|number| format!("images-{number}"));
    let count = count.unwrap_or(cores.min(MAX_WORKERS)).max(1);
    builder.num_threads(count).build().context("cannot start the threads of data.num_workers")
}

/// Fills in the transforms that `later` leaves out from `first`, except for the random ones.
fn inherit(later: &ImagesConfig, first: &ImagesConfig) -> ImagesConfig {
    let mut config = ImagesConfig {
        normalize: later.normalize.clone().or(first.normalize.clone()),
        interpolation: later.interpolation.or(first.interpolation),
        skip_damaged: later.skip_damaged.or(first.skip_damaged),
        ..later.clone()
    };
    if later.resize.or(later.center_crop).or(later.random_resized_crop).is_none() {
        (config.resize, config.center_crop) = match first.random_resized_crop {
            None => (first.resize, first.center_crop),
            Some(crop) => {
                let [height, width] = crop.height_and_width();
                (Some(ImageSize::Side(height.max(width))), Some(crop))
            }
        };
    }
    config
}

/// Numbers the classes of `listing` as the first dataset does.
fn renumber(listing: &mut Listing, classes: &[String]) -> Result<()> {
    let (vocabulary, mut numbers) = (Vocabulary::new(classes), Vec::new());
    for name in &listing.classes {
        let Some(number) = vocabulary.find(name) else {
            let hint = suggest::hint(name, classes.iter().map(String::as_str));
            bail!("the folder \"{name}\" is no class of the training set; {hint}");
        };
        numbers.push(number);
    }
    listing.files.iter_mut().for_each(|(_, class)| *class = class.map(|local| numbers[local]));
    Ok(())
}

/// The size of each image, or zeros for one that is skipped. Skipping must be decided before the
/// run, since every rank needs the same samples; so with `skip_damaged` each image is decoded here.
fn image_sizes(
    listing: &Listing,
    config: &ImagesConfig,
    workers: &ThreadPool,
) -> Result<Vec<[u32; 2]>> {
    let skips = config.skip_damaged.unwrap_or(false);
    let measure = |file: &[u8]| match skips {
        true => decode::decode(file).map(|image| image.size()),
        false => decode::size(file),
    };
    let key = Key::new("images", &[&listing.stamp.clone().finalize()], &skips)?;
    let (damaged, [sizes]) = cache::get(&key, |[out]| {
        let progress =
            Progress::start("checking the images in", &config.folder, listing.files.len());
        let mut damaged = Vec::new();
        for files in listing.files.chunks(256) {
            let measure = |(path, _): &(PathBuf, _)| Ok(measure(&read(path)?));
            let sizes: Result<Vec<_>> = workers.install(|| files.par_iter().map(measure).collect());
            for ((path, _), size) in files.iter().zip(sizes?) {
                if let Err(error) = &size {
                    let fault = format!("{}: {error:#}", path.display());
                    ensure!(skips, "{fault}; remove it, or set skip_damaged = true");
                    damaged.push(fault);
                }
                out.write_all(size.unwrap_or_default().map(u32::to_le_bytes).as_flattened())?;
            }
            progress.add(files.len());
        }
        Ok(damaged)
    })?;
    damaged.iter().take(MAX_NAMED_FILES).for_each(|fault| tracing::warn!("skipped {fault}"));
    if !damaged.is_empty() {
        let (count, all, folder) = (damaged.len(), listing.files.len(), config.folder.display());
        tracing::warn!("skipped {count} damaged of the {all} images in {folder}");
    }
    Ok(sizes.as_chunks().0.as_chunks().0.iter().map(|size| size.map(u32::from_le_bytes)).collect())
}

/// The one size that all images have once transformed.
fn common_size(
    files: &[(PathBuf, Option<usize>)],
    sizes: &[[u32; 2]],
    transform: &Transform,
) -> Result<[u32; 2]> {
    let mut common = None;
    for ((path, _), &size) in files.iter().zip(sizes) {
        let [height, width] = in_file(path, || transform.output_size(size))?;
        let [first_height, first_width] = *common.get_or_insert([height, width]);
        ensure!(
            (height, width) == (first_height, first_width),
            "{} gives {width} x {height} pixels, but {} gives {first_width} x {first_height}; set \
             resize = [HEIGHT, WIDTH], or resize with center_crop",
            path.display(),
            files[0].0.display()
        );
    }
    common.context("there are no images")
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

impl Dataset for Images {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn rows(&self) -> usize {
        self.files.len()
    }

    fn fetch(&self, indices: &[usize], RngKey { seed, epoch }: RngKey) -> Result<Batch> {
        check_indices(indices, self.rows())?;
        let (rows, [height, width]) = (indices.len(), self.size.map(|side| side as usize));
        let row_size = 3 * height * width * size_of::<f32>();
        let mut pixels = zeroed_buffer(rows * row_size)?;
        let load = |(out, &row): (&mut [u8], &usize)| {
            let path = &self.files[row].0;
            let image = decode::decode(&read(path)?).with_context(|| {
                format!("{} (remove it, or set skip_damaged = true)", path.display())
            })?;
            let mut random = Random::new("images", &[seed, epoch, row as u64]);
            in_file(path, || self.transform.apply(image, &mut random, self.size, out))
        };
        self.workers.install(|| pixels.par_chunks_mut(row_size).zip(indices).try_for_each(load))?;

        let mut tensors =
            vec![("x".into(), Array::new(DType::F32, vec![rows, 3, height, width], pixels)?)];
        let class = |&row: &usize| self.files[row].1.map(|class| class as i64);
        if let Some(classes) = indices.iter().map(class).collect::<Option<Vec<_>>>() {
            tensors.push(("y".into(), Array::from_i64(vec![rows], &classes)?));
        }
        Ok(Batch { tensors, rows })
    }

    fn class_names(&self) -> Option<&[String]> {
        Some(&self.classes[..]).filter(|classes| !classes.is_empty())
    }
}
