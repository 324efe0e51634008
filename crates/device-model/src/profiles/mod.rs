//! Measured costs of elementwise ops, in the text form of XLA's `DeviceHloInstructionProfiles`.

#[cfg(test)]
mod tests;
mod text;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;
use std::{env, fmt, fs};

use ferrox_ir::{BinaryOp, ElementType, UnaryOp};

use self::text::Field;
use crate::{Architecture, Capability, Target};

/// The profile name of any device that is not a GPU.
const UNKNOWN_PROFILE: &str = "<unknown>";
const BUILT_IN: &str = include_str!("built_in.txtpb");
const BUILT_IN_DEFAULT: &str = "sm_90";
const VARIABLE: &str = "FERROX_OP_PROFILES";

/// The elementwise HLO opcodes that are neither a `UnaryOp` nor a `BinaryOp`. Their rows are kept, but not used.
const OTHER_OPCODES: [&str; 14] = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atanh",
    "bitcast-convert",
    "clamp",
    "compare",
    "convert",
    "copy",
    "cosh",
    "reduce-precision",
    "select",
    "sinh",
];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ProfileError(String);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OpTiming {
    /// Twice the latency in cycles, as in XLA.
    pub clock_cycles: i64,
    /// Results a cycle, on one multiprocessor. XLA's tables lack it.
    pub throughput: Option<f64>,
}

/// One device's table, by HLO opcode and element type.
pub type OpProfile = BTreeMap<(&'static str, ElementType), OpTiming>;

/// Tables by profile name, one of which is the default. Its `Display` is the text form.
#[derive(Clone, Debug, PartialEq)]
pub struct OpProfiles {
    tables: BTreeMap<String, OpProfile>,
    default: String,
}

impl OpProfiles {
    pub fn single(name: String, table: OpProfile) -> Self {
        Self { tables: [(name.clone(), table)].into(), default: name }
    }

    /// A later row overwrites an earlier one. There must be a table named `default`.
    pub fn load(text: &str, default: &str) -> Result<Self, ProfileError> {
        let tables = read_tables(text)?;
        if !tables.contains_key(default) {
            return Err(ProfileError(format!("there is no table for the default profile, {default:?}")));
        }
        Ok(Self { tables, default: default.into() })
    }

    pub fn built_in() -> &'static Self {
        static SINGLETON: LazyLock<OpProfiles> =
            LazyLock::new(|| OpProfiles::load(BUILT_IN, BUILT_IN_DEFAULT).expect("the built-in tables are valid"));
        &SINGLETON
    }

    /// The built-in tables, with those in the file that `FERROX_OP_PROFILES` names added or put in their place.
    pub fn from_environment() -> Result<Option<Self>, ProfileError> {
        let Some(path) = env::var_os(VARIABLE).filter(|path| !path.is_empty()) else { return Ok(None) };
        let failure =
            |cause: &dyn fmt::Display| ProfileError(format!("{VARIABLE}: {}: {cause}", Path::new(&path).display()));
        let text = fs::read_to_string(&path).map_err(|error| failure(&error))?;
        let tables = read_tables(&text).map_err(|error| failure(&error))?;
        if !tables.keys().any(|name| name.starts_with("sm_") || name == UNKNOWN_PROFILE) {
            return Err(failure(&"the file holds no table for a card, whose key would be like \"sm_90\""));
        }
        let mut profiles = Self::built_in().clone();
        profiles.tables.extend(tables);
        Ok(Some(profiles))
    }

    /// The table of the target's own name, or else the default: never that of a similar card.
    pub fn get(&self, target: &Target) -> &OpProfile {
        self.tables.get(&target.profile_name()).unwrap_or(self.get_default())
    }

    pub fn get_default(&self) -> &OpProfile {
        &self.tables[&self.default]
    }
}

impl Target {
    /// The name of this device's table: `sm_90`, `sm_100_B200` or `<unknown>`.
    pub fn profile_name(&self) -> String {
        match (self.architecture, self.name.split_whitespace().last()) {
            (Architecture::Cpu, _) => UNKNOWN_PROFILE.into(),
            (Architecture::Gpu(capability @ Capability { major: 10, minor: 0 }), Some(model)) => {
                format!("{capability}_{model}")
            }
            (Architecture::Gpu(capability), _) => capability.to_string(),
        }
    }
}

fn read_tables(text: &str) -> Result<BTreeMap<String, OpProfile>, ProfileError> {
    let mut tables = BTreeMap::<_, OpProfile>::new();
    for entry in text::parse(text)?.only(&["entries"])? {
        entry.only(&["key", "value"])?;
        let table = tables.entry(entry.required("key")?.scalar()?.into()).or_default();
        for row in entry.optional("value")?.map_or(Ok(&[][..]), |list| list.only(&["entries"]))? {
            row.only(&["instruction", "clock_cycles", "throughput", "operands", "fingerprint", "flops"])?;
            table.insert(read_key(row.required("instruction")?)?, read_timing(row)?);
        }
    }
    Ok(tables)
}

fn read_key(instruction: &Field) -> Result<(&'static str, ElementType), ProfileError> {
    let (opcode, element) = (instruction.required("opcode")?, instruction.required("shape")?.required("element_type")?);
    let (opcode_name, element_name) = (opcode.scalar()?, element.scalar()?);
    let own = UnaryOp::ALL.iter().map(|op| op.name()).chain(BinaryOp::ALL.iter().map(|op| op.name()));
    let known_opcode = own.chain(OTHER_OPCODES).find(|&name| name == opcode_name);
    let known_element = ElementType::ALL.iter().find(|element| element.name().eq_ignore_ascii_case(element_name));
    Ok((
        known_opcode.ok_or_else(|| opcode.error(format_args!("unknown elementwise opcode {opcode_name:?}")))?,
        *known_element.ok_or_else(|| element.error(format_args!("unknown element type {element_name:?}")))?,
    ))
}

fn read_timing(row: &Field) -> Result<OpTiming, ProfileError> {
    let cycles = |field: &Field| {
        let cycles = field.scalar()?.parse().ok().filter(|&cycles: &i64| cycles >= 0);
        cycles.ok_or_else(|| field.error("`clock_cycles` must be a whole number, and not negative"))
    };
    let throughput = |field: &Field| {
        let throughput = field.scalar()?.parse().ok().filter(|&rate: &f64| rate > 0.0 && rate.is_finite());
        throughput.ok_or_else(|| field.error("`throughput` must be a positive number"))
    };
    Ok(OpTiming {
        clock_cycles: row.optional("clock_cycles")?.map_or(Ok(0), cycles)?,
        throughput: row.optional("throughput")?.map(throughput).transpose()?,
    })
}

impl fmt::Display for OpProfiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, table) in &self.tables {
            writeln!(f, "entries {{\n  key: {name:?}\n  value {{")?;
            for ((opcode, element), OpTiming { clock_cycles, throughput }) in table {
                let element = element.name().to_ascii_uppercase();
                let instruction = format!("instruction {{ opcode: {opcode:?} shape {{ element_type: {element} }} }}");
                let throughput = throughput.map(|rate| format!(" throughput: {rate}")).unwrap_or_default();
                writeln!(f, "    entries {{ {instruction} clock_cycles: {clock_cycles}{throughput} }}")?;
            }
            writeln!(f, "  }}\n}}")?;
        }
        Ok(())
    }
}
