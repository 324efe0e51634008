//! Cards that can be compiled for without being present.

use ferrox_ir::Libraries;

use crate::{Architecture, Capability, Multiprocessor, OpCosts, OpProfiles, Processor, Target};

/// Name, compute capability, multiprocessors, MHz, GB/s and MiB of L2 cache.
type Card = (&'static str, u32, usize, u32, u32, usize);

/// As NVIDIA publishes them. They steer speed, never correctness. The first card of each capability stands for it.
const CARDS: [Card; 12] = [
    ("T4", 75, 40, 1590, 320, 4),
    ("A100", 80, 108, 1410, 2039, 40),
    ("A10", 86, 72, 1695, 600, 6),
    ("RTX 3090", 86, 82, 1695, 936, 6),
    ("L40S", 89, 142, 2520, 864, 96),
    ("L4", 89, 58, 2040, 300, 48),
    ("RTX 4090", 89, 128, 2520, 1008, 72),
    ("H100", 90, 132, 1980, 3350, 50),
    ("H200", 90, 132, 1980, 4800, 50),
    ("B200", 100, 148, 1965, 7700, 126),
    ("RTX 5090", 120, 170, 2410, 1792, 96),
    ("RTX 5080", 120, 84, 2620, 960, 64),
];

/// One that no card above has takes the figures of the one before it.
const CAPABILITIES: [u32; 11] = [75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121];

impl Target {
    /// A GPU with every library, named by capability (`sm_90`), by model (`H100`) or as the driver names it.
    pub fn named(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        let (name, number, card) = match CAPABILITIES.into_iter().find(|number| name == format!("sm_{number}")) {
            Some(number) => (name, number, nearest(number)),
            None => {
                let card = CARDS.iter().find(|card| model(&name) == model(&card.0.to_ascii_lowercase()))?;
                (format!("NVIDIA {}", card.0), card.1, card)
            }
        };
        Some(Self::with_figures(name, Capability { major: number / 10, minor: number % 10 }, card))
    }

    /// A GPU of any capability, with every library, and the figures of the nearest card that is not newer.
    pub fn typical(capability: Capability) -> Self {
        Self::with_figures(capability.to_string(), capability, nearest(10 * capability.major + capability.minor))
    }

    fn with_figures(name: String, capability: Capability, card: &Card) -> Self {
        let &(_, _, processors, megahertz, gigabytes_a_second, cache_mebibytes) = card;
        let target = Self {
            name,
            architecture: Architecture::Gpu(capability),
            processors,
            processor: Processor::Multiprocessor(Multiprocessor::typical()),
            clock_hz: f64::from(megahertz) * 1e6,
            bandwidth: f64::from(gigabytes_a_second) * 1e9,
            bandwidth_reached: 0.88,
            last_level_cache_bytes: cache_mebibytes << 20,
            sector_bytes: 32,
            launch_seconds: 1.5e-6,
            launches_per_condition: 3.0,
            early_start_seconds: 40e-6,
            short_kernel_seconds: 9e-6,
            libraries: Libraries::ALL,
            op_costs: OpCosts::default(),
            schedule_seed: None,
        };
        target.with_op_profiles(OpProfiles::built_in())
    }

    /// The shortest spellings that [`named`](Self::named) takes.
    pub fn names() -> impl Iterator<Item = String> {
        CAPABILITIES.iter().map(|number| format!("sm_{number}")).chain(CARDS.iter().map(|card| card.0.into()))
    }
}

fn nearest(capability: u32) -> &'static Card {
    CARDS.iter().filter(|card| card.1 <= capability).min_by_key(|card| capability - card.1).unwrap_or(&CARDS[0])
}

/// The first word with a digit in it: `4090` in `nvidia geforce rtx 4090`.
fn model(name: &str) -> Option<&str> {
    let mut words = name.split([' ', '-', '_']).map(|word| word.trim_start_matches("rtx"));
    words.find(|word| word.contains(|letter: char| letter.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_are_found_by_any_usual_name() {
        let found =
            |name| Target::named(name).map(|target| (target.architecture.label(&target.name), target.processors));
        for (name, label, processors) in [
            ("sm_90", "sm_90", 132),
            ("SM_87", "sm_87", 72),
            ("NVIDIA H100 80GB HBM3", "NVIDIA H100 (sm_90)", 132),
            ("NVIDIA A100-SXM4-40GB", "NVIDIA A100 (sm_80)", 108),
            ("a10", "NVIDIA A10 (sm_86)", 72),
            ("Tesla T4", "NVIDIA T4 (sm_75)", 40),
            ("rtx4090", "NVIDIA RTX 4090 (sm_89)", 128),
            ("NVIDIA GeForce RTX 5090", "NVIDIA RTX 5090 (sm_120)", 170),
        ] {
            assert_eq!(found(name), Some((label.into(), processors)), "{name}");
        }
        assert!(["", "sm_70", "sm_95", "V100", "cpu"].map(found).iter().all(Option::is_none));
        assert!(Target::names().all(|name| Target::named(&name).is_some()));
    }
}
