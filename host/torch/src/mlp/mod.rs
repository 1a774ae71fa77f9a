//! The built-in multilayer perceptron.

mod survey;

use anyhow::{Result, anyhow, ensure};
use roundpen_core::data::Dataset;
use roundpen_core::random::Random;
pub use survey::Survey;
use survey::Task;
use tch::{Kind, Reduction, Tensor};

use crate::config::{MlpConfig, check_size};
use crate::model::Model;
use crate::pass::{Mode, NamedTensors};
use crate::weight::{Role, Weight};

/// Flattens and standardises `x`, then applies linear layers with ReLU and dropout between them.
pub struct Mlp {
    mean: Tensor,
    std: Tensor,
    layers: Vec<Layer>,
    dropout: f64,
    task: Task,
}

struct Layer {
    weight: Tensor,
    bias: Tensor,
}

impl Layer {
    /// Draws from the distribution of `torch.nn.Linear`.
    fn new(inputs: usize, outputs: usize, random: &mut Random) -> Result<Self> {
        let bound = (inputs as f64).sqrt().recip();
        let mut draw = |count| {
            let one = |_| ((2.0 * random.uniform() - 1.0) * bound) as f32;
            let mut values = Vec::new();
            ensure!(
                values.try_reserve_exact(count).is_ok(),
                "no memory for a layer of {inputs} by {outputs} weights; lower model.mlp.hidden"
            );
            values.extend((0..count).map(one));
            Ok(Tensor::f_from_slice(&values)?)
        };
        let weight = draw(outputs * inputs)?.f_view([outputs as i64, inputs as i64])?.f_detach()?;
        Ok(Self { weight, bias: draw(outputs)? })
    }
}

impl Mlp {
    /// Reads the labels of `others`, and the training set once, into `survey` unless that is given.
    pub fn new(
        config: &MlpConfig,
        seed: u64,
        train: &dyn Dataset,
        others: &[&dyn Dataset],
        survey: &mut Option<Survey>,
    ) -> Result<Self> {
        let survey = match survey {
            Some(saved) => {
                saved.check(train, "the training set as it is now", seed).map(|()| saved)?
            }
            none => none.insert(Survey::of(train, seed)?),
        };
        others.iter().try_for_each(|set| survey.check(*set, "an evaluation set", seed))?;
        let (mean, std) = (Tensor::f_from_slice(&survey.mean)?, Tensor::f_from_slice(&survey.std)?);
        let task = survey.task;
        let (Task::Classes(outputs) | Task::Numbers(outputs)) = task;
        let widths = [&[mean.numel()], config.hidden.as_slice(), &[outputs]].concat();
        check_size(&widths).map_err(|mistake| anyhow!("model.mlp.hidden {}", mistake.problem))?;
        let mut random = Random::new("mlp", &[seed]);
        let layers = widths.windows(2).map(|pair| Layer::new(pair[0], pair[1], &mut random));
        Ok(Self {
            mean,
            std,
            layers: layers.collect::<Result<_>>()?,
            dropout: config.dropout,
            task,
        })
    }
}

impl Model for Mlp {
    fn weights(&self) -> Vec<Weight> {
        let mut weights = vec![
            Weight::new("mean", &self.mean, Role::Constant),
            Weight::new("std", &self.std, Role::Constant),
        ];
        for (i, Layer { weight, bias }) in self.layers.iter().enumerate() {
            weights.push(Weight::new(format!("layers.{i}.weight"), weight, Role::Trained));
            weights.push(Weight::new(format!("layers.{i}.bias"), bias, Role::Trained));
        }
        weights
    }

    fn forward(&mut self, batch: &NamedTensors, mode: Mode) -> Result<NamedTensors> {
        let x = batch.get("x")?;
        let rows = x.size()[0];
        let mut hidden = x.f_reshape([rows, -1])?.f_to_kind(Kind::Float)?.f_sub(&self.mean)?;
        hidden = hidden.f_div_(&self.std)?;
        for (i, Layer { weight, bias }) in self.layers.iter().enumerate() {
            if i > 0 {
                hidden = hidden.f_relu_()?;
                if self.dropout > 0.0 && mode == Mode::Training {
                    hidden = hidden.f_dropout(self.dropout, true)?;
                }
            }
            hidden = hidden.f_linear(weight, Some(bias))?;
        }
        Ok(match (self.task, batch.find("y")) {
            (Task::Classes(_), None) => [("logits", hidden)].into(),
            (Task::Numbers(_), None) => [("prediction", hidden)].into(),
            (Task::Classes(_), Some(y)) => {
                let y = y.f_reshape([rows])?.f_to_kind(Kind::Int64)?;
                let loss =
                    hidden.f_cross_entropy_loss(&y, None::<Tensor>, Reduction::Mean, -100, 0.0)?;
                let acc = hidden.f_argmax(1, false)?.f_eq_tensor(&y)?.f_mean(Kind::Double)?;
                [("loss", loss), ("acc", acc), ("logits", hidden)].into()
            }
            (Task::Numbers(_), Some(y)) => {
                let prediction = hidden.f_reshape_as(y)?;
                let loss = prediction.f_mse_loss(&y.f_to_kind(Kind::Float)?, Reduction::Mean)?;
                [("loss", loss), ("prediction", prediction)].into()
            }
        })
    }

    fn output_names(&self) -> Option<Vec<String>> {
        let names: &[&str] = match self.task {
            Task::Classes(_) => &["loss", "acc", "logits"],
            Task::Numbers(_) => &["loss", "prediction"],
        };
        Some(names.iter().map(ToString::to_string).collect())
    }
}
