//! `ferrox devices`.

use std::io::{self, Write};

use anyhow::Result;
use ferrox_cuda::{InstalledLibrary, Inventory};

use crate::program;

/// List the cards, the driver and NVIDIA's libraries, and what to install for those that are missing
#[derive(clap::Args)]
pub struct Devices;

impl Devices {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        print(&ferrox_cuda::inventory(), out)?;
        Ok(writeln!(out, "{:<10}{}", "in use", program::device()?.name())?)
    }
}

fn print(Inventory { driver, cards, libraries }: &Inventory, out: &mut dyn Write) -> io::Result<()> {
    let mut row = |label: &str, text: String| writeln!(out, "{label:<10}{text}");
    row("driver", driver.as_ref().map_or_else(ToString::to_string, |(major, minor)| format!("CUDA {major}.{minor}")))?;
    for (ordinal, card) in cards.iter().enumerate() {
        let text = card.as_ref().map_or_else(ToString::to_string, |(target, bytes)| {
            let (name, gibibytes) = (target.architecture.label(&target.name), *bytes as f64 / f64::from(1 << 30));
            let (processors, bandwidth) = (target.processors, target.bandwidth / 1e9);
            format!("{name}, {processors} multiprocessors, {gibibytes:.1} GiB, {bandwidth:.0} GB/s")
        });
        row(&format!("card {ordinal}"), text)?;
    }
    libraries.iter().try_for_each(|InstalledLibrary { name, purpose, path, requirement }| match path {
        Some(path) => row(name, path.display().to_string()),
        None => row(name, format!("missing; a GPU uses it for {purpose}: pip install '{requirement}'")),
    })
}

#[cfg(test)]
mod tests {
    use ferrox_device_model::Target;

    use super::*;

    #[test]
    fn cards_and_libraries_are_listed() {
        let library = |name, path: Option<&str>| InstalledLibrary {
            name,
            purpose: "sums",
            path: path.map(Into::into),
            requirement: "sums==2".into(),
        };
        let libraries = vec![library("cuOne", Some("/lib/one.so")), library("cuTwo", None)];
        let mut text = Vec::new();
        print(&Inventory { driver: Ok((13, 0)), cards: vec![Ok((Target::h100(), 80 << 30))], libraries }, &mut text)
            .unwrap();
        let expected = [
            "driver    CUDA 13.0",
            "card 0    NVIDIA H100 80GB HBM3 (sm_90), 132 multiprocessors, 80.0 GiB, 3350 GB/s",
            "cuOne     /lib/one.so",
            "cuTwo     missing; a GPU uses it for sums: pip install 'sums==2'",
        ];
        assert_eq!(String::from_utf8(text).unwrap().lines().collect::<Vec<_>>(), expected);
    }
}
