"""Each private name of Keras and TensorFlow still does what we rely on, and only compat.py uses any."""

import ast
import importlib
import re
import sys
import textwrap
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import streamtrain as st
from streamtrain.models import PerStep, compat
from streamtrain.models.interception import intercepting
from streamtrain.models.layers.padding import ignoring_padding, real_steps

PACKAGE = Path(st.__file__).parent
CHECKED_PACKAGES = (
    "runtime",
    "models",
    "training",
    "exporting",
    "algorithms",
    "workflows",
)  # those that handle models
INTERNAL_MODULES = re.compile(r"\b(keras|tensorflow|tf)(\.| import )(src|python|__internal__)\b")
ONES = np.ones((1, 2), np.float32)


def summing():
    return keras.Sequential([keras.Input((2,)), layers.Dense(1, kernel_initializer="ones")])


def test_two_devices_in_a_new_process(python):
    """TensorFlow can split the CPU only before it has started, which importing the models must not do."""
    script = """
        from streamtrain.models import compat
        import keras, tensorflow as tf

        assert not compat.tensorflow_has_started()
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
        assert compat.tensorflow_has_started()

        kernel, strategy = model.weights[0], tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        with strategy.scope():
            compat.recreate_variables(model)
        assert [copy.numpy().item() for copy in strategy.experimental_local_results(kernel.value)] == [1, 1]

        for skips, expected in ((False, 2), (True, 1)):
            with strategy.scope():
                optimizer = keras.optimizers.SGD(1.0)
                optimizer.build([kernel])
            if skips:
                compat.skip_gradient_reduction(optimizer)
            kernel.assign([[0.0]])
            tf.function(lambda: strategy.run(lambda: optimizer.apply([-tf.ones((1, 1))], [kernel])))()
            assert kernel.numpy().item() == expected, (skips, kernel.numpy())
    """
    result = python.run("-c", textwrap.dedent(script))
    assert result.returncode == 0, result.stderr


def test_a_model_predicts_with_its_recreated_variables():
    model = summing()
    assert model.predict_on_batch(ONES) == 2
    compat.recreate_variables(model)
    model.weights[1].assign([5.0])
    assert model.predict_on_batch(ONES) == 7


def test_nested_and_shared_layers_and_their_seeds_are_found_once():
    dropout = layers.Dropout(0.5)
    inner = keras.Sequential([dropout])
    outer = keras.Sequential([inner, dropout])
    assert sorted(map(id, compat.all_layers(outer))) == sorted(map(id, (outer, inner, dropout)))
    assert compat.seed_generators(outer) == [dropout.seed_generator]


def test_the_first_layer_may_be_the_input():
    assert compat.first_layer(summing()).batch_shape == (None, 2)


def test_a_symbolic_tensor_leads_to_the_call_that_made_it():
    layer, inputs = layers.Dense(2), keras.Input((2,))
    once = layer(inputs)
    operation, call, (source,) = compat.producer(layer(once))
    assert (operation, call) == (layer, 1) and source is once


def test_a_symbolic_input_leads_to_the_layers_that_take_it():
    inputs, takers = keras.Input((2,)), [layers.Dense(2), layers.Identity()]
    layers.Dense(1)(takers[0](inputs) + takers[1](inputs))
    assert compat.consumers(inputs) == takers


def test_a_model_takes_another_shape_until_the_block_ends():
    model = keras.Model(inputs := keras.Input((3,)), layers.ReLU()(inputs))
    with compat.taking_any_shape(model):
        assert model(ONES).shape == (1, 2)
    with pytest.raises(ValueError, match="incompatible"):
        model(ONES)


def test_a_callback_fixes_its_direction_once():
    callback = keras.callbacks.EarlyStopping("val_error", min_delta=0.5, mode="min")
    callback.set_model(summing())
    compat.set_monitor_op(callback)
    assert callback.monitor_op(1, 2) and callback.min_delta == -0.5
    callback.on_epoch_end(0, {"val_error": 1.0})
    assert callback.min_delta == -0.5


def test_a_frozen_function_has_no_variables_and_can_be_pruned():
    scale = tf.Variable(2.0)
    function = tf.function(lambda x, y: (x * scale, y), autograph=False)
    frozen = compat.frozen(function.get_concrete_function(*[tf.TensorSpec(())] * 2))
    scale.assign(0.0)
    assert frozen.prune(frozen.inputs[0], frozen.outputs[0])(tf.constant(3.0)) == 6


def test_a_function_without_checks_still_updates_its_variables():
    total = tf.Variable(1.0)
    function = tf.function(lambda pair, scale: total.assign_add(sum(pair) * scale) * 2, autograph=False)
    arguments = [tf.constant(2.0), tf.constant(3.0)], tf.constant(10.0)
    call = compat.without_checks(function.get_concrete_function(*arguments))
    assert [call(*arguments) for _ in range(2)] == [102, 202]


def test_slurm_hosts_keep_their_order():
    assert compat.slurm_tasks("node[9-10],gpu", "2(x2),1") == [("node9", 2), ("node10", 2), ("gpu", 1)]


def test_a_layer_of_a_changed_class_is_called_and_saved_as_that_class():
    layer = layers.TimeDistributed(layers.Identity())
    compat.change_class(layer, PerStep)
    assert layer.call.__func__ is PerStep.call
    assert keras.saving.serialize_keras_object(layer)["registered_name"] == "streamtrain>PerStep"


def test_keras_runs_an_overridden_call_until_the_block_ends():
    model = summing()
    with pytest.raises(KeyError), intercepting(model.layers, lambda layer, call, x: call(x) * 10):
        assert model(ONES) == 20
        raise KeyError
    assert model(ONES) == 2 and "call" not in vars(model.layers[0])


@pytest.mark.parametrize("kind", [layers.Dense, lambda *args, **kwargs: layers.Conv1D(*args, 1, **kwargs)])
def test_bias_and_activation_can_be_switched_off(kind):
    layer = kind(1, activation="relu", kernel_initializer="ones", bias_initializer="ones")
    assert layer(-ONES[None]) == 0
    with compat.overriding([layer], lambda _: {"use_bias": False, "bias": None, "activation": None}):
        assert layer(-ONES[None]) == -2
    assert layer(ONES[None]) == 3


def test_keras_applies_an_overridden_activity_penalty():
    layer = layers.Identity(activity_regularizer=keras.regularizers.L1(1.0))

    @tf.function(input_signature=[tf.TensorSpec((None, None))], autograph=False)
    def penalty(steps):
        with ignoring_padding(layer), real_steps(steps < 5):
            layer(steps)
        return layer.losses[0]

    assert penalty([[2.0, 9.0]]) == 2


def test_random_layers_draw_from_an_overridden_seed_generator():
    layer, values = layers.Dropout(0.5), np.ones(100, np.float32)
    with compat.overriding(
        compat.seed_generators(layer), lambda _: {"next": lambda **_: tf.constant([1, 2])}
    ):
        np.testing.assert_array_equal(layer(values, training=True), layer(values, training=True))
    assert not np.array_equal(layer(values, training=True), layer(values, training=True))


def test_a_renamed_method_fails_the_import_and_the_error_names_the_tested_versions(monkeypatch):
    (owner,) = (kind for kind in keras.Optimizer.__mro__ if "_all_reduce_sum_gradients" in vars(kind))
    monkeypatch.delattr(owner, "_all_reduce_sum_gradients")
    monkeypatch.delitem(sys.modules, compat.__name__)
    with pytest.raises(
        st.StreamtrainError, match=r"_all_reduce_sum_gradients.*Keras 3\.15.*TensorFlow 2\.22"
    ):
        importlib.import_module(compat.__name__)


def nodes_in(path):
    return list(ast.walk(ast.parse(path.read_bytes())))


def is_call(node, *names):
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) in names


def attribute_name(node):
    """The attribute that `x.name`, `getattr(x, "name")` or `vars(x)["name"]` uses."""
    if isinstance(node, ast.Subscript) and is_call(node.value, "vars"):
        return getattr(node.slice, "value", None)
    if is_call(node, "getattr", "hasattr", "setattr") and isinstance(node.args[1], ast.Constant):
        return node.args[1].value
    return node.attr if isinstance(node, ast.Attribute) else None


def is_private(name):
    return isinstance(name, str) and name.startswith("_") and not name.endswith("__")


def patches_an_object(node):
    """Setting the public `optimizer` of a model, which callbacks read, does not count."""
    if isinstance(node, ast.Subscript) and is_call(node.value, "vars"):
        return not isinstance(node.ctx, ast.Load) and attribute_name(node) != "optimizer"
    return isinstance(node, ast.Attribute) and (
        node.attr == "__setattr__" or (node.attr == "update" and is_call(node.value, "vars"))
    )


def test_every_private_attribute_in_compat_is_checked_at_import():
    used = {attribute_name(node) for node in nodes_in(PACKAGE / "models/compat.py")}
    checked = {name for names in compat.PRIVATE_NAMES.values() for name in names}
    assert set(filter(is_private, used)) <= checked <= used


def test_no_other_module_uses_a_private_name():
    files = set(PACKAGE.rglob("*.py")) - {PACKAGE / "models/compat.py"}
    found = [str(path) for path in files if INTERNAL_MODULES.search(path.read_text("utf-8"))]
    nodes = [
        (path, node)
        for path in files
        if path.relative_to(PACKAGE).parts[0] in CHECKED_PACKAGES
        for node in nodes_in(path)
    ]
    ours = {"_replace", "_asdict", "_fields"}  # of named tuples
    for _, node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            ours.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            ours.add(ast.unparse(node).removeprefix("self."))
    for path, node in nodes:
        name = attribute_name(node)
        if (is_private(name) and name not in ours) or patches_an_object(node):
            found.append(f"{path}:{node.lineno}")
    assert not found, "move these uses to models/compat.py"
