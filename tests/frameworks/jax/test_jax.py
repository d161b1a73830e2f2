"""JAX's arrays, typed keys and pytrees. Each test has a process of its own, since others fork."""

from python_support import run_python

PRELUDE = """
        import sys, ckptd, flax, jax, jax.numpy as jnp, numpy as np, optax
        from flax import nnx

        def assert_same(actual, expected):
            assert jax.tree.structure(actual) == jax.tree.structure(expected)
            for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
                assert type(a) is type(b) and jax.typeof(a) == jax.typeof(b), (a, b)
                assert repr(a) == repr(b) and bool(jnp.all(a == b)), (a, b)

        def round_trip(saved, live):
            with ckptd.Checkpointer(sys.argv[1]) as ckpt:
                ckpt.save(1, saved)
                assert ckpt.restore(live) == 1
"""


def check(run, code):
    result = run_python(PRELUDE + code, run)
    assert result.returncode == 0, result.stderr


def test_arrays_keys_and_registered_nodes(run):
    check(
        run,
        """
        @jax.tree_util.register_pytree_node_class
        class Scaled:
            def __init__(self, value, count, function):
                self.value, self.count, self.function = value, count, function

            def tree_flatten(self):
                return (self.value,), (self.count, self.function)

            @classmethod
            def tree_unflatten(cls, static, children):
                return cls(*children, *static)

        def make(seed):
            key = jax.random.key(seed)
            w = jax.random.normal(key, (2, 3))
            params = flax.core.FrozenDict(dense={"w": w, "h": w.astype(jnp.bfloat16)})
            return {
                "keys": [key, jax.random.split(key, 3), jax.random.key(seed, impl="rbg")],
                "raw key": jax.random.PRNGKey(seed),
                "weak": jnp.asarray(0.5 + seed),
                "params": params,
                "plain": (plain := {"w": [w]}),
                "average": {"w": [w + 1]} if seed == 1 else plain,
                "adam": jax.tree.map(lambda x: x + seed, optax.adam(0.1).init(params)),
                "own": Scaled(Scaled(w * 2, seed, jnp.sin), 7, jnp.cos),
                "partial": jax.tree_util.Partial(jnp.add, w),
                "state": nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(seed))),
            }

        saved, live = make(1), make(2)
        before = live["params"]
        round_trip(saved, live)
        assert_same(live, saved)
        assert_same(before, make(2)["params"])
        loaded = ckptd.load(sys.argv[1])
        assert_same(loaded["keys"], saved["keys"])
        assert np.array_equal(loaded["params"]["dense"]["w"], saved["params"]["dense"]["w"])

        with ckptd.Checkpointer(sys.argv[1]) as ckpt:
            try:
                ckpt.restore(make(2) | {"params": flax.core.FrozenDict(other=jnp.ones(1))})
                sys.exit("it was not refused")
            except ckptd.MismatchError as error:
                assert "'params/dense'" in str(error), error
        """,
    )


def test_nnx_and_linen_training_continue_exactly(run):
    check(
        run,
        """
        from flax.training.train_state import TrainState
        import warnings
        warnings.filterwarnings("ignore", ".*by name only")

        def make(seed):
            rngs = nnx.Rngs(seed)
            model = nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
            optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
            layer = flax.linen.Dense(2)
            params = layer.init(jax.random.key(seed), jnp.ones(3))
            linen = TrainState.create(apply_fn=layer.apply, params=params, tx=optax.adam(0.1))
            return {"model": model, "optimizer": optimizer, "linen": linen}

        def train(model, optimizer, linen):
            for _ in range(2):
                optimizer.update(model, nnx.grad(lambda m: (m(jnp.ones((4, 3))) ** 2).sum())(model))
                loss = lambda params: (linen.apply_fn(params, jnp.ones(3)) ** 2).sum()
                linen = linen.apply_gradients(grads=jax.grad(loss)(linen.params))
            return linen

        saved, live = make(1), make(2)
        saved["linen"] = train(**saved)
        model, optimizer = live["model"], live["optimizer"]  # as a script's own variables
        round_trip(saved, live)
        assert_same(train(model, optimizer, live["linen"]).params, train(**saved).params)
        assert_same(nnx.state(model), nnx.state(saved["model"]))
        """,
    )
