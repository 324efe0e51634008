//! A program's arguments.

use anyhow::Result;
use ferrox::{Buffer, Device, Executable};
use ferrox_ir::{Literal, TensorType};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

#[derive(clap::Args)]
pub struct Inputs {
    /// The seed of the random inputs
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

impl Inputs {
    /// An argument for each of the program's parameters.
    pub fn upload(&self, device: &Device, executable: &Executable) -> Result<Vec<Buffer>> {
        let mut random = SmallRng::seed_from_u64(self.seed);
        let upload = |shape: &ferrox::Shape| {
            let ty = TensorType::new(shape.element(), shape.dims());
            let array = Literal::from_f64(ty.clone(), (0..ty.count()).map(|_| random.random()));
            Ok(device.upload_bytes(shape, array.bytes())?)
        };
        executable.parameters().iter().map(upload).collect()
    }
}
