import os
import sys
from concurrent.futures import ThreadPoolExecutor

from fastci_action.project.analyser import Analyser


def test_each_thread_gets_the_answer_to_its_own_question():
    names = [f"name_{number}_" for number in range(200)]
    with ThreadPoolExecutor(8) as threads, Analyser(sys.executable, os.environ) as analyser:
        answers = threads.map(analyser.outline, [name.encode() for name in names], timeout=60)
        assert all(name.encode() in answer for name, answer in zip(names, answers, strict=True))
