import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamtrain as st
from streamtrain.errors import StreamtrainWarning
from tests.processes import wait_until
from tests.runtime.toy_policies import Ramp

STEP = {"x": 0}


@pytest.fixture
def other():
    with ThreadPoolExecutor(1) as thread:
        yield thread


def test_calls_that_overlap_are_an_error(other):
    policy = Ramp()
    policy.gate = threading.Semaphore(0)
    first = other.submit(policy, STEP)
    wait_until(policy._guard._lock.locked)
    for call in (policy.reset, lambda: policy(STEP)):
        with pytest.raises(st.StreamtrainError, match="one policy for each thread"):
            call()
    policy.gate.release()
    assert first.result()["action"][0] == 1


def test_two_threads_cannot_each_run_an_episode_in_turns(other):
    policy = Ramp()
    policy.reset()
    other.submit(policy.reset).result()
    policy(STEP)
    with pytest.raises(st.StreamtrainError, match="another thread is running an episode"):
        other.submit(policy, STEP).result()


@pytest.mark.filterwarnings("error")
def test_one_thread_may_reset_for_another_or_take_the_next_episode(other):
    policy = Ramp()
    for resetting in (other.submit(policy.reset).result, policy.reset):
        resetting()
        other.submit(policy, STEP).result()
    policy.reset()
    policy(STEP)
    assert len(policy.seen) == 3


def test_a_pool_may_take_the_steps_in_turn_with_a_warning(other):
    policy = Ramp()
    other.submit(policy, STEP).result()
    with pytest.warns(StreamtrainWarning, match="count as one episode"):
        policy(STEP)
    for _ in range(2):
        other.submit(policy.reset).result()
        other.submit(policy, STEP).result()
        policy(STEP)
        policy.reset()
    assert len(policy.seen) == 6


@pytest.mark.filterwarnings("error")
def test_a_policy_without_state_serves_any_number_of_threads():
    policy = Ramp(chunk=0, execute=1)
    with ThreadPoolExecutor(8) as threads:
        found = threads.map(lambda x: policy.reset() or policy({"x": x})["action"][0], range(500))
    assert list(found) == list(range(1, 501))
