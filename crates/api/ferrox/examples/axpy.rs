// Compiles a StableHLO program, runs it on the GPU if there is one, measures it, and saves and loads it.

const PROGRAM: &str = "
func.func @main(%a: tensor<f32>, %x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> {
  %scale = stablehlo.broadcast_in_dim %a, dims = [] : (tensor<f32>) -> tensor<4xf32>
  %scaled = stablehlo.multiply %scale, %x : tensor<4xf32>
  %sum = stablehlo.add %scaled, %y : tensor<4xf32>
  return %sum : tensor<4xf32>
}";

fn main() -> ferrox::Result<()> {
    let client = ferrox::Client::new()?;
    let device = &client.devices()[0];
    let axpy = device.compile(PROGRAM)?;

    let a = device.upload(&[], &[2.0f32])?;
    let x = device.upload(&[4], &[1.0f32, 2.0, 3.0, 4.0])?;
    let y = device.upload(&[4], &[0.5f32; 4])?;
    let sum = axpy.execute([a.clone(), x.clone(), y.clone()])?[0].to_vec::<f32>()?;
    println!("{sum:?} on {}", device.name());
    assert_eq!(sum, [2.5, 4.5, 6.5, 8.5]);

    // These bytes can go into a file. Loading them compiles nothing.
    let saved = axpy.save()?;
    let loaded = device.load(&saved)?;

    let (results, time) = ferrox::device_time(|| loaded.execute([a, x, y]));
    assert_eq!(results?[0].to_vec::<f32>()?, sum);
    println!("{} saved bytes ran in {:?} of device time", saved.len(), time.total());

    // No GPU is needed to compile for one.
    println!("{} bytes for an H100", ferrox::compile_for("H100", PROGRAM)?.len());
    Ok(())
}
