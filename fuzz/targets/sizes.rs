//! Well-typed programs of extreme sizes, through the compiler. `cargo fuzz fmt` shows a finding as StableHLO.

#![no_main]

use std::fmt;

use arbitrary::{Arbitrary, Unstructured};
use ferrox_device_model::Target;

struct Case {
    target: Target,
    source: String,
}

impl<'a> Arbitrary<'a> for Case {
    fn arbitrary(choices: &mut Unstructured<'a>) -> arbitrary::Result<Self> {
        let bare = || Target { libraries: Default::default(), ..Target::h100() };
        let target = choices.choose::<fn() -> Target>(&[Target::h100, Target::cpu, bare])?();
        Ok(Self { target, source: ferrox_fuzz::extreme_program(choices)? })
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "// {}, {:?}\n{}", self.target.name, self.target.libraries, self.source)
    }
}

libfuzzer_sys::fuzz_target!(|case: Case| {
    ferrox_fuzz::exercise(case.source.as_bytes(), &case.target);
});
