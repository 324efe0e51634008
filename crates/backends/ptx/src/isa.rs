//! The instruction set that a card gets, and the version of PTX that a module declares.

use crate::uses::ByteUses;

/// Architectures, each with the first PTX version that knows it, or for sm_75 its `tanh`. Every driver that Ferrox runs on
/// with that card accepts the version.
const TARGETS: [(u32, Version); 11] = [
    (75, (7, 0)),
    (80, (7, 0)),
    (86, (7, 1)),
    (87, (7, 4)),
    (89, (7, 8)),
    (90, (7, 8)),
    (100, (8, 6)),
    (103, (8, 8)),
    (110, (9, 0)),
    (120, (8, 7)),
    (121, (8, 8)),
];

/// The version that kernels with tile statements declare. It is CUDA 12.0's, the oldest driver that Ferrox runs on.
const TILES: Version = (8, 0);
/// The version that gave sm_89 its matmuls of 8-bit floats, and `wgmma` those of signed by unsigned bytes. It needs the
/// driver of CUDA 12.4.
const MORE_BYTE_MATMULS: Version = (8, 4);
/// The version that gave sm_89 its conversions of 8-bit floats, and needs the driver of CUDA 12.1.
const ADA_FP8_CONVERSIONS: Version = (8, 1);
/// The version that lets a kernel's arguments exceed 4 KiB. It needs the driver of CUDA 12.1.
const MANY_ARGUMENTS: Version = (8, 1);

type Version = (u32, u32);

#[derive(Clone, Copy)]
pub(crate) struct Isa {
    sm: u32,
    version: Version,
    /// Whether the card is of exactly that architecture, and not a later one that the driver compiles for.
    is_exact: bool,
}

impl Isa {
    pub fn of(major: u32, minor: u32) -> Self {
        let card = major * 10 + minor;
        let (sm, version) = TARGETS.into_iter().rfind(|&(sm, _)| sm <= card).unwrap_or(TARGETS[0]);
        Self { sm, version, is_exact: sm == card }
    }

    /// Ampere and later have bfloat16 conversions, and a `min` and a `max` in which NaN wins.
    pub fn is_ampere(self) -> bool {
        self.sm >= 80
    }

    /// Ada and later convert to and from e4m3 and e5m2.
    pub fn has_float8(self) -> bool {
        self.sm >= 89
    }

    /// Hopper and later have bfloat16 arithmetic, and can start a kernel before the one that it follows has ended.
    pub fn is_hopper(self) -> bool {
        self.sm >= 90
    }

    /// `wgmma` belongs to `sm_90a`, whose code runs on no other card.
    pub fn has_wgmma(self) -> bool {
        self.sm == 90 && self.is_exact
    }

    /// A module's first lines.
    pub fn header(self, uses_tiles: bool, bytes: ByteUses, arguments: usize) -> String {
        let needed = [
            (uses_tiles, TILES),
            (if self.has_wgmma() { bytes.mixes_signs } else { bytes.multiplies_fp8 }, MORE_BYTE_MATMULS),
            (bytes.converts_fp8 && self.sm == 89, ADA_FP8_CONVERSIONS),
            (8 * arguments > 4 << 10, MANY_ARGUMENTS),
        ];
        let (major, minor) = needed.into_iter().filter(|need| need.0).map(|need| need.1).fold(self.version, Ord::max);
        let features = if uses_tiles && self.has_wgmma() { "a" } else { "" };
        format!(".version {major}.{minor}\n.target sm_{}{features}\n.address_size 64\n", self.sm)
    }
}
