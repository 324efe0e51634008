//! What became of each loop: the decisions that the passes recorded, then the thunks that are left.

use ferrox_program::{Program, Remark, Thunk, ThunkKind, Topic};
use itertools::Itertools;

/// A paragraph for each place in the source that has, or had, a loop.
pub fn describe(program: &Program) -> String {
    let mut remarks = program.remarks.iter().filter(|remark| remark.topic == Topic::Loop).cloned().collect_vec();
    program.root.for_all(&mut |thunk| {
        if matches!(thunk.kind, ThunkKind::While { .. } | ThunkKind::Repeat { .. }) {
            let text = format!("thunk {:03}: a kernel for each step{}", thunk.info.id, driver(program, thunk));
            remarks.push(Remark::new(Topic::Loop, thunk.info.location.as_deref(), text));
        }
    });
    let by_place = remarks.iter().into_group_map_by(|remark| &remark.place);
    let paragraph = |place: &String| {
        let lines = by_place[place].iter().map(|remark| format!("  {}\n", remark.text)).join("");
        if place.is_empty() {
            format!("loops with no source line\n{lines}")
        } else {
            format!("loop at {place}\n{lines}")
        }
    };
    remarks.iter().map(|remark| &remark.place).unique().map(paragraph).collect()
}

fn driver(program: &Program, thunk: &Thunk) -> String {
    match thunk.host_work() {
        _ if !program.target.has_streams() => String::new(),
        Some(name) => format!(", driven from the host, which {name} needs"),
        None => ", which a CUDA graph can hold".into(),
    }
}
