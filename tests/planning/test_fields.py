import streamtrain as st
from tests.formats.writers import write_rlbench


def test_rlbench_data_gets_its_default_inputs_outputs_and_history(fit, tmp_path):
    write_rlbench(tmp_path / "data")
    trainer = fit(tmp_path / "data", format_options={"camera": "wrist"}, memory="none", image_size=16)
    policy = st.load_policy(trainer.run_dir)
    assert {port.name for port in policy.signature.inputs} == {
        "joint_positions",
        "gripper_open",
        "wrist_rgb",
        "wrist_depth",
    }
    assert trainer.model.get_layer("wrist_rgb_history").output.shape[-1] == 4 * 4
    outputs = policy({name: rows[0] for name, rows in st.open_dataset(tmp_path / "data")[0].items()})
    shapes = {"joint_positions": (7,), "gripper_open": (), "target_position": (3,), "gripper_position": (3,)}
    assert {name: value.shape for name, value in outputs.items()} == shapes
