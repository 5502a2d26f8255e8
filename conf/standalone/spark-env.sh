# Copy this folder's files and ../get-gpus.sh into Spark's conf folder on every node.
GPUS_A_WORKER=${GPUS_A_WORKER:-$("$SPARK_CONF_DIR/get-gpus.sh" 2>/dev/null | grep -o '"[0-9]*"' | wc -l)}
SPARK_WORKER_OPTS="-Dspark.worker.resource.gpu.amount=$GPUS_A_WORKER -Dspark.worker.resource.gpu.discoveryScript=$SPARK_CONF_DIR/get-gpus.sh"
# The interpreter that has spark_llm, and the one that has vLLM.
export PYSPARK_PYTHON=${PYSPARK_PYTHON:-/opt/spark-llm/bin/python}
export SPARK_LLM_VLLM_PYTHON=${SPARK_LLM_VLLM_PYTHON:-/opt/vllm/bin/python}
