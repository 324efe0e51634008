use crate::after;

/// A hundred steps, each of which adds to a square grid its rows rolled by `shift`, and moved along by one column.
fn rolling(side: usize, shift: usize) -> String {
    let (grid, rest) = (format!("<{side}x{side}xf32>"), side - shift);
    format!(
        "(%start: {grid}) -> {grid} {{
        %c0 = s.constant dense<0> : <i32>
        %r:2 = s.while(%i = %c0, %u = %start) : <i32>, {grid}
        cond {{
            %n = s.constant dense<100> : <i32>
            %more = s.compare LT, %i, %n : (<i32>, <i32>) -> <i1>
            s.return %more : <i1>
        }} do {{
            %c1 = s.constant dense<1> : <i32>
            %next = s.add %i, %c1 : <i32>
            %top = s.slice %u [0:{shift}, 0:{side}] : ({grid}) -> <{shift}x{side}xf32>
            %rest = s.slice %u [{shift}:{side}, 0:{side}] : ({grid}) -> <{rest}x{side}xf32>
            %rolled = s.concatenate %rest, %top, dim = 0 : (<{rest}x{side}xf32>, <{shift}x{side}xf32>) -> {grid}
            %zero = s.constant dense<0.0> : <f32>
            %moved = s.pad %rolled, %zero, low = [0, 1], high = [0, -1], interior = [0, 0] : ({grid}, <f32>) -> {grid}
            %new = s.add %u, %moved : {grid}
            s.return %next, %new : <i32>, {grid}
        }}
        return %r#1 : {grid} }}"
    )
}

#[test]
fn a_loop_that_reads_near_cells_takes_several_steps_in_each_kernel() {
    assert!(after("stencils", &rolling(4096, 1)).contains("= stencil"));
}

#[test]
fn a_loop_that_reads_far_cells_takes_one() {
    assert!(!after("stencils", &rolling(4096, 100)).contains("= stencil"));
}
