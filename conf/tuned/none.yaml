# @package _global_
